import pytest

from tests.helpers import needs_kernels

pytestmark = needs_kernels
TINY = ("--width", 16, "--depth", 1, "--heads", 1, "--context", 16, "--batch", 2, "--steps", 3)


def test_training_through_the_interpreter_gives_the_loss_of_xla(cli):
    flags = ("train", "text.txt", *TINY, "--precision", "f32", "--backend", "cpu")
    expected = cli.json(*flags)["val_loss"]
    output, progress = cli(*flags, "--kernels", "pallas_interpret")
    assert (
        "pallas_interpret for attention, cross_entropy, embed, linear, rms_norm; xla for linear"
        in progress
    )
    assert float(output.split("val_loss")[1].split()[0]) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("train", "text.txt", *TINY, "--kernels", "pallas"), "needs an NVIDIA or AMD GPU"),
        (("train", "text.txt", "--kernels", "cuda"), "implementation must be one of auto"),
        (("bench", "kernels", "--save"), "--save needs an NVIDIA or AMD GPU"),
        (("bench", "kernels", "--save", "--quick"), "cannot go with --quick"),
        (("bench", "kernels", "--case", "matmul"), "case must be one of attention"),
        (("bench", "kernels", "--minutes", 0), "minutes must be"),
        (("bench", "kernels", "--out", "text.txt/rows"), "Cannot write text.txt/rows"),
        (("bench", "train", "--save"), "belongs to `nnjax bench kernels`"),
    ],
)
def test_what_cannot_run_is_refused_at_once(cli, arguments, message):
    assert message in cli.error(*arguments, "--backend", "cpu")
