from .entry import is_protected as is_protected, protect as protect, running_guards as running_guards
from .handshake import MACHINE_VARIABLE as MACHINE_VARIABLE
from .modes.gossip.neighbourhood import Neighbourhood as Neighbourhood, mix_neighbours as mix_neighbours
from .modes.tree.tree_aggregator import LocalTransport as LocalTransport, TreeAggregator as TreeAggregator
from .topology.plans import (
    Graph as Graph,
    Group as Group,
    Topology as Topology,
    join_groups as join_groups,
    parse_topology as parse_topology,
    single_workers as single_workers,
)
from .topology.tolerance import (
    describe_tolerance as describe_tolerance,
    fit_settings as fit_settings,
    tolerance_report as tolerance_report,
)
from .topology.voting_groups import voting_group as voting_group
