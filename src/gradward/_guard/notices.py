"""What the guard tells people, other than verdicts. Each kind is said once."""

NOTICES = {
    "no_majority": (
        "With fewer than 3 workers there is no majority, and this job has {n}. A bad gradient cannot be "
        "outvoted, so the job is not protected."
    ),
    "watching": "The guard only watches: it names bad workers, but their gradients still count.",
    "diverged": "At step {step}, half of the rows or more are not finite ({who}). Nobody is named for that.",
    "unequal_data": (
        "The workers' data look unequal: even in the most alike majority, gradients stay {ratio:.1f} times "
        "as far apart as chance would put them. While that lasts nobody is named for being different, and "
        "quiet attacks may go unnamed. If the data are meant to differ, pass iid=False; if not, shuffle "
        "them across the workers."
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
        "The optimizer stepped on gradients that did not pass through the guard, so THE JOB IS NOT "
        "PROTECTED. Run the forward pass through the DDP model that was given to protect(), and call "
        "protect() again after wrapping the model anew."
    ),
    "uncovered": (
        "The optimizer also trains {count} parameters that this DDP model does not reduce, and this guard "
        "does not protect them. Give each DDP model its own protect(), and unfreeze layers before wrapping."
    ),
    "long_suspect": (
        "Suspect for {steps} steps, on too little evidence to name: {who}. Rule auto leaves a suspect's "
        "rows out. If the data differ on purpose, pass iid=False."
    ),
    "too_many_suspects": (
        "Worker {who} looks bad too, but naming it would leave no majority. The assumption that most "
        "workers are honest and alike may not hold."
    ),
    "kept_in": (
        "Without named workers ({who}), rule {rule} could not withstand f={f}. So it still sees their "
        "rows, and outvotes them."
    ),
    "tolerance_spent": (
        "Rule {rule} withstands {f} bad of {n} workers here, and that margin is used up by {who}. Repair "
        "or replace before another one fails."
    ),
}
# These are worth saying again once a pardon has changed who is named.
AFTER_A_PARDON = {"tolerance_spent", "kept_in", "too_many_suspects", "long_suspect"}

CONSEQUENCES = {
    "exclude": "It stays out until it is pardoned.",
    "watch": "The guard only watches, so its gradients still count.",
    "stop": "Training stops.",
}
