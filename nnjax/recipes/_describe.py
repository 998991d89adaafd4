"""What a run says of itself before it starts."""

import jax

from nnjax import ops
from nnjax._paths import is_url, name_of
from nnjax._tree import Params, Tree
from nnjax.recipes._plan import RunPlan, decoder_of
from nnjax.recipes.job import Watcher

_MANY_PASSES = 20


def describe(plan: RunPlan, fixed: Params, watcher: Watcher) -> None:
    job = plan.job
    recipe = plan.recipe
    data = plan.data
    cost = plan.cost
    source = job.texts[0] if job.texts else "Python's language reference"
    source = name_of(source) if is_url(source) else source
    more = f" and {len(job.texts) - 1} more" if len(job.texts) > 1 else ""
    if job.mix:
        more += ", mixed as " + " : ".join(f"{weight / sum(job.mix):.1%}" for weight in job.mix)
    size, kind = data.tokenizer.vocab_size, recipe.tokenizer or "the model's tokenizer"
    kind = "the teacher's tokenizer" if job.teacher and not job.source else kind
    watcher.say(
        f"text     {source}{more}\ntokens   {data.train_tokens:,} to train on, "
        f"{data.held_out_tokens:,} held out; {kind}, vocabulary {size:,}"
    )
    if kind == "bpe" and size < recipe.vocab:
        watcher.say(f"The text repeats too few pairs for a vocabulary of {recipe.vocab:,}.")
    passes = (recipe.steps - job.first_step) * data.step_tokens / data.train_tokens
    if passes > _MANY_PASSES and recipe.objective != "grpo":
        watcher.say(
            f"The run reads the text {passes:,.0f} times over, so it may learn it by heart. "
            "If the held-out loss rises, add text or lower --steps."
        )

    sharded = "; fully sharded" if job.mesh.fsdp else ""
    sharded += f"; each layer split over {job.mesh.model}" if job.mesh.model > 1 else ""
    watcher.say(f"backend  {plan.backend}; {job.precision} products{sharded}")
    if plan.backend.name != "cpu" or job.implementation != "auto":
        watcher.say(f"kernels  {_kernels(plan, fixed)}")
    decoder = decoder_of(plan.model)
    trained = f", {cost.trained:,} of them trained" if cost.trained < cost.parameters else ""
    watcher.say(
        f"model    {job.source or recipe.style}, depth {decoder.depth}, width {decoder.width}, "
        f"context {recipe.context}: {cost.parameters:,} parameters{trained}"
    )
    if recipe.objective != "next-token":
        watcher.say(f"learns   {_objective(plan)}")
    if plan.backend.name == "cpu" and cost.step_flops > 1e13:
        watcher.say(
            f"One step is {cost.step_flops / 1e12:,.0f} TFLOP, which takes a CPU minutes "
            "or hours. Lower --accumulate or --batch, or use a GPU."
        )


def _objective(plan: RunPlan) -> str:
    job, recipe = plan.job, plan.recipe
    if job.teacher:
        return f"from {job.teacher}, at temperature {recipe.temperature:g}"
    reference = "the model as it starts" if plan.fixed else "the frozen base"
    held = f", beta {recipe.beta:g} against {reference}" if recipe.beta else ""
    asked = "as a user's message" if job.chat else "as text to continue"
    if recipe.objective == "dpo":
        return f"by DPO{held}; a prompt is read {asked}"
    answers = f"{recipe.group} answers of up to {recipe.answer_tokens} tokens"
    return f"by GRPO{held}; {answers} to each prompt, read {asked}"


def _kernels(plan: RunPlan, fixed: Params) -> str:
    """Each operation's implementation. A named one that cannot run raises here."""

    def micro_batch(leaf: Tree) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((plan.recipe.batch, *leaf.shape[1:]), leaf.dtype)

    batch = jax.tree.map(micro_batch, plan.objective.example_batch())
    with plan.backend.as_target():
        loss_fn = plan.objective.loss(str(plan.job.precision))
        made = ops.explain(loss_fn, plan.shapes(fixed), batch)
    users: dict[str, set[str]] = {}
    for choice in made:
        users.setdefault(choice.implementation.partition(":")[0], set()).add(choice.work.op)
    return "; ".join(
        f"{implementation} for {', '.join(sorted(names))}"
        for implementation, names in users.items()
    )
