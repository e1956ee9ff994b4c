from .arena.catalogue import default_batch as default_batch, load_task as load_task
from .arena.display import (
    heat_map as heat_map,
    run_experiment as run_experiment,
    show_summary as show_summary,
)
from .arena.experiment import FLAT as FLAT, plan_experiment as plan_experiment
from .arena.records import ResultStore as ResultStore, RunSettings as RunSettings
from .demo.display import (
    demo_introduction as demo_introduction,
    demo_progress as demo_progress,
    show_demo_result as show_demo_result,
)
from .demo.plan import (
    RESULT_FILE as RESULT_FILE,
    DemoPlan as DemoPlan,
    default_attackers as default_attackers,
    default_workers as default_workers,
    shape_of as shape_of,
)
from .demo.preflight import check_plan as check_plan
from .demo.supervisor import DemoStopped as DemoStopped, run_demo as run_demo
