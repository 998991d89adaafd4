"""What `nnjax train` prints when it has ended."""

from typing import TYPE_CHECKING

from nnjax.cli._eval import difference_text, score_text
from nnjax.cli._output import command, show

if TYPE_CHECKING:
    from nnjax.recipes.job import Outcome, TrainingJob

_UNITS = {
    "next-token": "nats per held-out token",
    "distill": "nats per held-out token from the teacher",
    "dpo": "nats per held-out pair",
}


def summarize(
    report: "Outcome",
    job: "TrainingJob",
    paths: dict[str, str],
    seconds: float,
    imports: list[str],
    code: list[str],
) -> None:
    """`imports` and `code` are the flags that name Python, which a resumed run needs again."""
    finished = report.steps == report.planned_steps
    steps = f"{report.steps:,}" + ("" if finished else f" of {report.planned_steps:,}")
    pace = f", {1000 * report.step_seconds:,.1f} ms a step" if report.step_seconds else ""
    show(f"\n{'finished' if finished else 'paused':<12}at step {steps} after {seconds:.1f} s{pace}")
    if report.tokens_per_second and report.peak_flops:
        show(
            f"speed       {report.tokens_per_second:,.0f} tokens/s, {report.flops_share:.0%} of "
            f"a peak of {report.peak_flops / 1e12:,.2f} TFLOP/s"
        )
    if report.val_loss is not None and report.objective == "grpo":
        start = "" if report.first_val_loss is None else f", from {-report.first_val_loss:z.4f}"
        show(f"reward      {-report.val_loss:z.4f} for greedy answers to held-out prompts{start}")
    elif report.val_loss is not None:
        bits, first = report.val_bits_per_character, report.first_val_loss
        show(
            f"val_loss    {report.val_loss:.4f} {_UNITS[report.objective]}"
            + ("" if bits is None else f" ({bits:.2f} bits per character)")
            + ("" if first is None else f", from {first:.4f}")
        )
    if accuracy := (report.val_metrics or {}).get("accuracy"):
        show(f"accuracy    {accuracy:.1%} of held-out pairs have moved towards the chosen answer")
    if task := report.evaluation:
        step = f" (step {task['before']['step']:,})" if task["before"]["step"] else ""
        show(f"task        {task['metric']} on {task['examples']:,} examples")
        show(f"  before    {score_text(task['before'])}{step}")
        show(f"  after     {score_text(task['after'])}")
        show(f"  change    {difference_text(task)}")
    if report.sample is not None:
        show(
            "sample\n" + "\n".join(f"  | {line}" for line in report.sample.strip("\n").split("\n"))
        )
    show(f"transfers   {report.telemetry}")
    for name, path in paths.items():
        step = f", from step {report.best_step:,}" if name == "best" else ""
        show(f"{'loss plot' if name == 'plot' else name:<11} {path}{step}")
    own = [word for module in imports for word in ("--import", module)]
    if not finished:
        show(f"next        {command('train', '--resume', '--out', job.out, *own, *code)}")
    elif report.chats:
        show(f"next        {command('chat', '--model', job.out, *own)}")
    else:
        words = (report.sample or "").split()
        prompt = ("--prompt", words[0][:20]) if words and words[0].isalnum() else ()
        show(f"next        {command('generate', '--model', job.out, *own, *prompt)}")
