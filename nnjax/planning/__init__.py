"""What a program will cost on a GPU, from compiling it on a machine that need not have one."""

from nnjax.planning._absent import absent_gpus
from nnjax.planning._compile import compile_for, plan_step
from nnjax.planning._report import Report
from nnjax.planning.cards import CARDS
from nnjax.telemetry.hlo import Collective

__all__ = ["CARDS", "Collective", "Report", "absent_gpus", "compile_for", "plan_step"]
