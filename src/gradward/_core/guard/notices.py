"""The texts of the guard's events, other than verdicts."""

# Each of these is emitted once.
NOTICES = {
    "no_majority": (
        "With fewer than 3 workers there is no majority, and this job has {n}. A bad gradient cannot be "
        "outvoted, so the job is not protected."
    ),
    "watching": "The guard only watches: it names bad workers, but their gradients still count.",
    "diverged": (
        "At step {step}, half of the gradients or more are not finite ({who}). Nobody is named for that."
    ),
    "unequal_data": (
        "The workers' data look unequal: even in the most alike majority, gradients stay {ratio:.1f} times "
        "as far apart as chance would put them. While that lasts nobody is named for being different, and "
        "small attacks may go undetected. If the data are meant to differ, pass iid=False; if not, shuffle "
        "them across the workers."
    ),
    "unequal_noise": (
        "Workers {who} say that they add much more or much less noise for privacy than most do, which can "
        "get them left out or named. Give all the same noise_multiplier, clip and batch size, or set iid to "
        "false."
    ),
    "copying": (
        "Workers {who} keep sending nearly the same gradient as another of them. One may be the original, "
        "so nobody is named for it; under rule auto, copies share one vote. Check that each worker gets "
        "its own data."
    ),
    "identical": (
        "At step {step}, every worker sent the very same gradient. Check that each gets its own data, as "
        "from a DistributedSampler."
    ),
    "bypassed": (
        "The optimizer stepped on gradients that did not pass through the guard, so they were not even "
        "watched. Run the forward pass through the model that was given to protect()."
    ),
    "uncovered": (
        "The optimizer also trains {count} parameters that no protected model reduces, so their gradients "
        "are not protected. Give each wrapped model its own protect(), and unfreeze layers before wrapping."
    ),
    "outvoted": (
        "Only some workers may train {parameters}, or parts of that. Rule {rule} can outvote them, which "
        "would freeze those weights. Rule auto lets them learn."
    ),
    "few_present": (
        "At step {step} only {count} of {n} ranks have data left, too few to withstand f={f}. Such steps "
        "use rule {rule} on the gradients there are. To avoid them, give all ranks equally many batches."
    ),
    "overflow_dropped": (
        "At step {step}, the gradient of worker {who} overflowed in a way that the loss scale does not "
        "explain. Such gradients are dropped, and the scale stays."
    ),
    "replicas_differ": (
        "At step {step}, no majority of the ranks holds the same {parameters}, so nothing can be repaired. "
        "All ranks must load the same weights, and run the same optimizer and schedule."
    ),
    "repaired": (
        "At step {step}, the weights of worker {who} differed from the majority's, and were replaced. That "
        "alone names nobody: other hardware and compiled optimizers round differently, and schedules differ "
        "after Join."
    ),
    "switched": "GRADWARD_MODE={mode} is set, so THE JOB IS NOT PROTECTED. Unset it to turn the guard on.",
    "momentum_reset": (
        "Worker momentum starts again from zero. To keep it, resume with the same ranks on the same "
        "machines, each from the state that it saved itself."
    ),
    "no_optimizer": (
        "The optimizer that was given to protect() has not stepped for {count} backward passes. If another "
        "has taken its place, pass that one to protect() too: until then its steps are not checked."
    ),
    "few_losses": (
        "At step {step}, only {count} of {n} ranks handed in a loss. It takes a majority, so that no rank "
        "can lie about it, and these are ignored. Call guard.observe(loss=...) on every rank."
    ),
    "closed": "The guard was closed before step {step}. It still defends the job, but nothing is recorded.",
    "long_suspect": (
        "Suspect for {steps} steps, on too little evidence to name: {who}. Rule auto leaves a suspect's "
        "gradients out. If the data differ on purpose, pass iid=False."
    ),
    "too_many_suspects": (
        "Worker {who} looks bad too, but naming it would leave no majority. The assumption that most "
        "workers are honest and alike may not hold."
    ),
    "auditor_wrong": (
        "At step {step}, the replay that worker {who} made of another's gradient was wrong, as a majority "
        "showed. Nobody is named for that, and others audit in its place. Check its hardware, and that it "
        "can read every worker's data."
    ),
    "replay_unsettled": (
        "At step {step}, the gradient of worker {who} did not match its replays, but rounding may explain "
        "that, or the replays differ among themselves. Such gradients count, and nobody is named for them."
    ),
    "split_vote": (
        "At step {step}, workers {who} found no majority in their group. Such a group is left out of the "
        "step, and nobody is named. {advice}"
    ),
    "kept_in": (
        "Without named workers ({who}), rule {rule} could not withstand f={f}. So it still sees their "
        "gradients, and outvotes them."
    ),
    "tolerance_spent": (
        "Rule {rule} withstands {f} bad of {n} workers here, and that many are named: worker {who}. "
        "Repair or replace them before another one fails."
    ),
}
# These are about some workers. Those with a count are emitted again each time that it doubles.
REPORTS = {
    "not_finite": (
        "At step {step}, the gradient of worker {who} was not finite ({count} so far). A bad sample or a "
        "hardware fault can cause that. A worker that keeps sending such gradients is named."
    ),
    "outlier": (
        "At step {step}, the gradient of worker {who} was {size} ({count} so far). Check its hardware and "
        "its data."
    ),
    "differs": (
        "The gradients of worker {who} differ steadily from the others'. Unlike data would explain that, and "
        "so would poison, so it stays in with a bounded weight. If all workers should be alike, pass "
        "iid=True to have it left out and named. If their data differ on purpose, pass iid=False."
    ),
    "left_out": (
        "Worker {who} has been left out of {steps} of the last {of} steps ({count} in all), so the model "
        "learns less from its data. Check its hardware and its data. If the workers' data differ on "
        "purpose, pass iid=False."
    ),
    "dropped": (
        "At step {step}, too much of the gradient of worker {who} had been reduced before the guard could "
        "leave it out. So the gradients so far were set to zero on all ranks."
    ),
    "idle": (
        "Worker {who} has sent nothing but zeros for {steps} steps running, and they count in the mean. "
        "Unless it is padding an epoch, check its data and its loss."
    ),
}
# These may be emitted again once a pardon has changed who is named.
AFTER_A_PARDON = {"tolerance_spent", "kept_in", "too_many_suspects", "long_suspect"}

CONSEQUENCES = {
    "exclude": "It stays out until it is pardoned.",
    "watch": "The guard only watches, so its gradients still count.",
    "stop": "Training stops.",
}
