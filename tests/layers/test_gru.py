import jax
import numpy as np
import pytest

from nnjax.errors import InputError
from nnjax.layers import GRU
from tests.helpers import assert_close, normal, random_params

both_ways = pytest.mark.parametrize("reverse", [False, True])


@pytest.fixture(autouse=True)
def _exact_products():
    with jax.default_matmul_precision("highest"):
        yield


@both_ways
def test_values_and_gradients_equal_pytorchs_on_packed_rows(backend, reverse):
    torch = pytest.importorskip("torch")
    rnn, layer = torch.nn.utils.rnn, GRU(3, 4, reverse=reverse)
    params, x, state, lengths = random_params(layer), normal(3, 6, 3), normal(3, 4), [6, 4, 1]
    peer = torch.nn.GRU(3, 4, batch_first=True, bidirectional=True)
    theirs = {
        side: {
            leaf: getattr(peer, f"{name}_{letter}h_l0{'_reverse' * reverse}")
            for leaf, name in (("kernel", "weight"), ("bias", "bias"))
        }
        for side, letter in (("input", "i"), ("state", "h"))
    }
    jax.tree.map(lambda leaf, ours: leaf.data.copy_(torch.tensor(ours.T)), theirs, params)
    packed = rnn.pack_padded_sequence(torch.tensor(x), lengths, batch_first=True)
    outputs, final = peer(packed, torch.tensor(np.stack([state] * 2)))
    outputs = rnn.pad_packed_sequence(outputs, batch_first=True)[0].chunk(2, -1)[reverse]
    (outputs.sin().sum() + final[int(reverse)].sum()).backward()

    def loss(params):
        mask = np.arange(6) < np.array(lengths)[:, None]
        outputs, final = layer.apply(params, x, mask=mask, state=state)
        return jax.numpy.sin(outputs).sum() + final.sum(), (outputs, final)

    gradients, found = jax.jit(jax.grad(loss, has_aux=True))(params)
    assert_close(found, (outputs.detach().numpy(), final[int(reverse)].detach().numpy()))
    assert_close(gradients, jax.tree.map(lambda leaf: leaf.grad.numpy().T, theirs))


@pytest.mark.core
@both_ways
def test_padding_anywhere_changes_nothing(backend, reverse):
    layer, x = GRU(3, 4, reverse=reverse), normal(1, 3, 3)
    places = np.array([[0, 1, 2], [5, 6, 7], [1, 4, 5]])
    padded, rows = np.full((3, 8, 3), np.nan, np.float32), np.arange(3)[:, None]
    padded[rows, places] = x
    params, mask, apply = random_params(layer), ~np.isnan(padded[..., 0]), jax.jit(layer.apply)
    outputs, final = jax.device_get(apply(params, padded, mask=mask))
    assert_close((outputs[rows, places], final), apply(params, x.repeat(3, 0)), 1e-5)
    assert not outputs[~mask].any()
    with pytest.raises(InputError, match="Expected x"):
        layer.apply(params, padded, mask=mask[:, :3])
