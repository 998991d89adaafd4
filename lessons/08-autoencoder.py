# %% [markdown]
# # How much of a picture fits in two numbers?
#
# An *autoencoder* learns without labels. An encoder $f$ squeezes a picture into a short *code*, a
# decoder $g$ draws it again from the code alone, and both are trained to make
#
# $$\lVert g(f(x)) - x \rVert^2$$
#
# small. If $f$ and $g$ are linear, the best they can do is known: project onto the plane along
# which the data vary most, which is *principal component analysis* (PCA). Hidden layers let that
# plane bend to follow the data. How much does bending buy?
#
# The data are handwritten digits of 64 pixels by E. Alpaydin and C. Kaynak, as scikit-learn ships
# them.

# %%
import jax
import numpy as np
import optax

import nnjax
from nnjax import course
from nnjax.models import MLP

SEED = course.seed()
train, test = course.digits(SEED)
CODE = course.setting("code", 2, low=2, high=32)
NOISE = course.setting("noise", 0.15, low=0.0, high=1.0)
STEPS = course.setting("steps", 2000, low=100, high=10_000)

# %% [markdown]
# ## The flat baseline

# %%
mean = train["x"].mean(axis=0)
plane = np.linalg.svd(train["x"] - mean, full_matrices=False).Vh[:CODE]  # [CODE, 64]
codes = {"PCA": (test["x"] - mean) @ plane.T}
drawn = {"PCA": codes["PCA"] @ plane + mean}

# %% [markdown]
# ## The autoencoder
#
# The target is the input itself. A little noise on the input keeps the encoder from learning each
# training picture by heart. The noise is drawn on the device, from the `key` that `fit` gives each
# step. In `nnjax lab`, the callback `course.live` shows the drawings as they improve.

# %%
encoder = MLP((64, 128, 64, CODE), "silu")
decoder = MLP((CODE, 64, 128, 64), ("silu", "silu", "sigmoid"))


def loss_fn(params, batch, key):
    noisy = batch["x"] + NOISE * jax.random.normal(key, batch["x"].shape)
    code = encoder.apply(params["encoder"], noisy)
    error = nnjax.losses.squared_error(decoder.apply(params["decoder"], code), batch["x"])
    return error + 1e-3 * (code**2).mean()  # or a few codes would stray far from the rest


def draw(params, axes):
    again = decoder.apply(params["decoder"], encoder.apply(params["encoder"], test["x"][:12]))
    rows = {"original": test["x"], "PCA": drawn["PCA"], "autoencoder": jax.device_get(again)}
    course.plot_images(axes, {name: x[:12].reshape(-1, 8, 8) for name, x in rows.items()})


first, second, key = jax.random.split(jax.random.key(SEED), 3)
start = {"encoder": encoder.init(first), "decoder": decoder.init(second)}
batches = nnjax.data.random_batches(x=train["x"], batch=128, seed=SEED)
optimizer = optax.adam(optax.cosine_decay_schedule(0.01, STEPS))
logging = {"log_every": STEPS // 40, "callback": course.live(draw)}
with course.watch("Training"):
    run = nnjax.fit(loss_fn, start, optimizer, batches, steps=STEPS, key=key, **logging)

codes["autoencoder"] = np.asarray(encoder.apply(run.params["encoder"], test["x"]))
drawn["autoencoder"] = np.asarray(decoder.apply(run.params["decoder"], codes["autoencoder"]))

# %% [markdown]
# ## What survives
#
# We measure the error of the drawings, and also whether like digits got like codes: how often is a
# held-out picture's nearest neighbour, by code, the same digit? Training never saw a label.


# %%
def neighbours_agree(code):
    distances = ((code[:, None] - code) ** 2).sum(axis=2) + np.diag(np.full(len(code), np.inf))
    return np.mean(test["y"][distances.argmin(axis=1)] == test["y"])


error = {
    name: np.mean((x - test["x"]) ** 2) for name, x in ({"mean picture": mean} | drawn).items()
}
agree = {name: neighbours_agree(code) for name, code in codes.items()}
course.table("Held-out squared error for each pixel", error, ".4f")
course.table("The nearest code is the same digit", agree, ".0%")
course.claim(
    error["autoencoder"] < 0.75 * error["PCA"], "Bending cuts the error by over a quarter."
)
course.claim(agree["autoencoder"] > agree["PCA"] + 0.1, "Its codes keep the digits apart better.")

# %%
with course.figure("Held-out digits, drawn again from their codes", height=1.9) as axes:
    draw(run.params, axes)

with course.figure("Where each digit lands", 2, height=3.8) as panels:
    for axes, (name, code) in zip(panels, codes.items(), strict=True):
        for digit in range(10):
            axes.scatter(*code[test["y"] == digit, :2].T, s=30, marker=f"${digit}$", linewidths=0.3)
        axes.set(title=name, xticks=[], yticks=[])

# %% [markdown]
# The decoder draws a *typical* digit of the right kind rather than a blur. What it cannot keep in
# two numbers is the handwriting.
#
# ## Exercises
#
# 1. Raise `CODE` to 4, 8 and 16. At what length does PCA catch up, and which claim fails first?
# 2. Decode ten evenly spaced points between the codes of a 0 and a 1. Are they all digits?
# 3. Remove the noise and train five times as long. Compare the training and the held-out error.
#
# ## Source
#
# Hinton and Salakhutdinov, *Reducing the Dimensionality of Data with Neural Networks*, 2006.
# Vincent and others, *Extracting and Composing Robust Features with Denoising Autoencoders*, 2008.
