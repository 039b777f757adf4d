"""python -m utils.benchmarks NAME [ARGUMENTS ...]"""

import ast
import runpy
import sys
from pathlib import Path

NAMES = (
    *(
        "suite",
        "scores",
        "peers",
        "baselines",
        "fixed_steps",
        "export_speed",
        "vector",
        "units",
        "learner",
        "loop",
        "sum_tree",
    ),
    *("replay", "memory", "faults", "scaling"),
    *("family_scores", "loop_scores", "loop_rules", "limit_plants", "nonlinear_plants", "ablation"),
)

if __name__ == "__main__":
    if len(sys.argv) > 1 and sys.argv[1] in NAMES:
        runpy.run_module(f"utils.benchmarks.{sys.argv.pop(1)}", run_name="__main__", alter_sys=True)
    else:
        print(__doc__)
        for name in NAMES:
            about = ast.get_docstring(ast.parse(Path(__file__).with_name(f"{name}.py").read_bytes())) or ""
            print(f"  {name:<14}{about.splitlines()[0]}")
        sys.exit(2 if len(sys.argv) > 1 and sys.argv[1] not in ("-h", "--help") else 0)
