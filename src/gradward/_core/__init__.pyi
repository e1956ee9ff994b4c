from .aggregation.aggregate import DTYPES as DTYPES, aggregate as aggregate
from .aggregation.catalogue import RULES as RULES, STAGES as STAGES
from .aggregation.kernels import kernels_for as kernels_for
from .aggregation.kernels.block import Block as Block, Measure as Measure, Mixing as Mixing
from .aggregation.kernels.bucket import Spans as Spans
from .aggregation.rows import Layout as Layout, Rows as Rows, RuleContext as RuleContext
from .aggregation.rule import (
    MAX_WORKERS as MAX_WORKERS,
    MOST_GUARDED as MOST_GUARDED,
    Rule as Rule,
    aggregator_name as aggregator_name,
    is_coordinate_wise as is_coordinate_wise,
    max_tolerance as max_tolerance,
    resolve_rule as resolve_rule,
    rule_uses as rule_uses,
    run_rule as run_rule,
    takes_weights as takes_weights,
)
from .aggregation.rules.coordinate import median_window as median_window
from .aggregation.rules.distance import FAR_RATIO as FAR_RATIO, majority_distance as majority_distance
from .aggregation.squares import LARGEST as LARGEST
from .arrays import (
    Flags as Flags,
    Floats as Floats,
    Indices as Indices,
    lower_median as lower_median,
    median_row as median_row,
    split_columns as split_columns,
    to_device as to_device,
    transport_dtype as transport_dtype,
)
from .detection.adam import (
    NOMINATED as NOMINATED,
    NOMINATION_FIELDS as NOMINATION_FIELDS,
    Moments as Moments,
    adam_moments as adam_moments,
    first_columns as first_columns,
)
from .detection.assessment import Assessment as Assessment
from .detection.attribution import most_changed_parameters as most_changed_parameters
from .detection.detector import Detector as Detector
from .detection.own_summary import OwnSummary as OwnSummary, tensor_sizes as tensor_sizes
from .detection.records import Test as Test
from .detection.sizes import LENGTH as LENGTH, MOST_TOKENS as MOST_TOKENS, TENSORS as TENSORS
from .detection.sketch import Sketcher as Sketcher
from .detection.summaries import (
    BATCH_FIELDS as BATCH_FIELDS,
    CELLS as CELLS,
    REACHED as REACHED,
    SAMPLES as SAMPLES,
    SOURCE as SOURCE,
    TOKENS as TOKENS,
    Source as Source,
    Summaries as Summaries,
    Summariser as Summariser,
    values_at as values_at,
)
from .guard.budgets import Budgets as Budgets, claim_from as claim_from
from .guard.combining import MEDIAN as MEDIAN, choose_rule as choose_rule, length_cap as length_cap
from .guard.engine import Engine as Engine
from .guard.guard import Guard as Guard
from .guard.loss_monitor import metric_event as metric_event
from .guard.measuring import (
    CHECKSUMS as CHECKSUMS,
    HEADER_FIELDS as HEADER_FIELDS,
    gather_checked as gather_checked,
    measure_with as measure_with,
)
from .guard.monitor import MOMENTS as MOMENTS, Monitor as Monitor
from .guard.notices import AFTER_A_PARDON as AFTER_A_PARDON, CONSEQUENCES as CONSEQUENCES, NOTICES as NOTICES
from .guard.policy import ExclusionPolicy as ExclusionPolicy
from .guard.readings import (
    EPSILON as EPSILON,
    LOSS as LOSS,
    LOSS_CHANCE as LOSS_CHANCE,
    LOSS_COUNT as LOSS_COUNT,
    METADATA as METADATA,
    METRIC_SIGN as METRIC_SIGN,
    RATE as RATE,
    READING_COLUMNS as READING_COLUMNS,
    Readings as Readings,
    Value as Value,
    as_floats as as_floats,
    readings_table as readings_table,
    token_count as token_count,
)
from .guard.recorder import (
    Outputs as Outputs,
    PathLike as PathLike,
    check_outputs as check_outputs,
    check_path as check_path,
)
from .guard.roster import (
    NOT_FINITE as NOT_FINITE,
    Parts as Parts,
    Placement as Placement,
    Roster as Roster,
    can_be_proof as can_be_proof,
    verdict_fields as verdict_fields,
)
from .guard.settings import Action as Action, Settings as Settings, check_settings as check_settings
from .guard.state import (
    copy_evidence as copy_evidence,
    for_any_model as for_any_model,
    reading_state as reading_state,
    restore_state as restore_state,
    save_state as save_state,
    verdict_of as verdict_of,
    without_keys as without_keys,
)
from .guard.statistics import as_percentages as as_percentages, short as short
from .guard.step import (
    Entry as Entry,
    Outcome as Outcome,
    OwnGradient as OwnGradient,
    PendingStep as PendingStep,
    Proof as Proof,
    StepInputs as StepInputs,
    StepMeasurements as StepMeasurements,
)
from .guard.summary import Summary as Summary
from .guard.tally import Tally as Tally, is_due as is_due
from .privacy.account import PrivacyAccount as PrivacyAccount, PrivacyParameters as PrivacyParameters
from .privacy.loader import PoissonSampler as PoissonSampler
from .privacy.make_private import (
    check_parameters as check_parameters,
    make_private as make_private,
    require_opacus as require_opacus,
)
from .privacy.registry import (
    OPACUS_REFUSAL as OPACUS_REFUSAL,
    account_of as account_of,
    is_private as is_private,
)
from .replay.causes import (
    EXPLANATIONS as EXPLANATIONS,
    Cause as Cause,
    faulty_sizes as faulty_sizes,
    find_cause as find_cause,
    sizes_at as sizes_at,
)
from .replay.differences import (
    format_difference as format_difference,
    gradient_difference as gradient_difference,
    gradient_norm as gradient_norm,
    pairwise_differences as pairwise_differences,
)
from .replay.replayer import (
    BufferKey as BufferKey,
    Replayer as Replayer,
    ReplayRequest as ReplayRequest,
    copy_buffers as copy_buffers,
)
from .replay.seeder import ForwardSeeder as ForwardSeeder, seed_of as seed_of
from .replay.settings import (
    ReplayFunction as ReplayFunction,
    ReplaySettings as ReplaySettings,
    check_replay as check_replay,
    check_share as check_share,
    check_tolerance as check_tolerance,
    default_tolerance as default_tolerance,
)
from .replay.stats import ReplayStats as ReplayStats
from .replay.weight_check import WeightCheck as WeightCheck
