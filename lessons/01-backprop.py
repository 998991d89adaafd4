# %% [markdown]
# # How does a network know which way to move each weight?
#
# A network is a chain of simple functions that ends in one number, the loss. Learning needs the
# slope of that loss along every weight: its *gradient*. We could nudge each weight and look, but
# that costs a pass through the network for every weight. Backpropagation finds all the slopes in
# one extra pass. Here you write it, check it twice, and train with it.
#
# The task is made up, so that you can see all of it: which of three spiral arms is a point on?

# %%
import jax
import jax.numpy as jnp
import numpy as np

from nnjax import course, reference

SEED = course.seed()  # any whole number will do
train, test = course.spirals(SEED)

# %% [markdown]
# ## One layer, forward and back
#
# Write $\bar{v}$ for the slope of the loss along $v$. The chain rule says that a layer which is
# told $\bar{y}$ for its output can work out the slopes for its inputs, knowing nothing else about
# the network. A dense layer computes $y = xW + b$, and so
#
# $$\bar{x} = \bar{y} W^\top, \qquad \bar{W} = x^\top \bar{y}, \qquad \bar{b} = \sum_r \bar{y}_r.$$
#
# Every row $r$ of the batch uses the same $W$ and $b$, which is why their slopes add up over rows.
# In code, a layer returns its output together with a function that goes back through it.


# %%
def dense(x, kernel, bias):
    def backward(dy):
        return dy @ kernel.T, x.T @ dy, dy.sum(axis=0)

    return x @ kernel + bias, backward


def tanh(x):
    y = np.tanh(x)
    return y, lambda dy: dy * (1 - y**2)


# %% [markdown]
# ## The whole network
#
# Call the layers in order, then their `backward` functions in reverse order. That is all there is
# to backpropagation. The last link is the *cross entropy*: softmax turns three scores, the
# *logits*, into probabilities, and the loss is minus the logarithm of the right arm's. It comes
# from `nnjax.reference`, where every function is written in this style.


# %%
def loss_and_gradients(params, x, y):
    z, through_first = dense(x, params["w1"], params["b1"])
    hidden, through_tanh = tanh(z)
    logits, through_second = dense(hidden, params["w2"], params["b2"])
    loss, through_loss = reference.cross_entropy(logits, y)

    (dlogits,) = through_loss(1.0)  # the slope of the loss along itself is 1
    dhidden, dw2, db2 = through_second(dlogits)
    _, dw1, db1 = through_first(through_tanh(dhidden))
    return loss, {"w1": dw1, "b1": db1, "w2": dw2, "b2": db2}


rng = np.random.default_rng(SEED)
shapes = {"w1": (2, 32), "b1": (32,), "w2": (32, 3), "b2": (3,)}
start = {name: rng.normal(0, 0.5, shape) for name, shape in shapes.items()}
_, by_hand = loss_and_gradients(start, **train)

# %% [markdown]
# ## Is it right?
#
# A wrong gradient raises no error; it only learns badly. So check it the slow way, by nudging each
# weight: $\bar{w} \approx (L(w + \epsilon) - L(w - \epsilon)) / 2\epsilon$.


# %%
def nudged(name, index, amount):
    moved = start[name].copy()
    moved[index] += amount
    return loss_and_gradients(start | {name: moved}, **train)[0]


errors = [
    abs((nudged(name, index, 1e-5) - nudged(name, index, -1e-5)) / 2e-5 - slope)
    for name in start
    for index, slope in np.ndenumerate(by_hand[name])
]
course.claim(max(errors) < 1e-7, f"All {len(errors)} slopes match their finite differences.")

# %% [markdown]
# JAX knows the `backward` of each of its operations and chains them as you did. Write only the
# forward pass, and `jax.grad` gives the rest. It works in 32 bits, so expect about six digits.


# %%
def loss(params, x, y):
    logits = jnp.tanh(x @ params["w1"] + params["b1"]) @ params["w2"] + params["b2"]
    return -jax.nn.log_softmax(logits)[jnp.arange(len(y)), y].mean()


with jax.default_matmul_precision("highest"):  # a GPU would otherwise round the products
    by_jax = jax.jit(jax.grad(loss))(start, **train)
gap = max(np.abs(by_hand[name] - by_jax[name]).max() for name in start)
course.claim(gap < 1e-5, "jax.grad finds the gradient that we found by hand.")

# %% [markdown]
# ## Learning
#
# Step against the gradient, again and again. The baseline is the same descent with no hidden layer,
# which can only draw straight lines. `course.watch` counts the arrays that cross between the host,
# where Python and NumPy run, and the device, where JAX computes. This is all NumPy, so expect none.

# %%
params, losses = start, []
with course.watch("Training"):
    for _ in range(2000):
        value, slopes = loss_and_gradients(params, **train)
        params = {name: params[name] - 0.5 * slopes[name] for name in params}
        losses.append(value)

linear = reference.Network([2, 3], loss="cross_entropy", seed=SEED)
linear_losses = linear.train(train["x"], train["y"], steps=2000, learning_rate=0.5)

models = {
    "straight lines": linear.predict,
    "one hidden layer": lambda x: (
        np.tanh(x @ params["w1"] + params["b1"]) @ params["w2"] + params["b2"]
    ),
}
accuracy = {name: np.mean(f(test["x"]).argmax(axis=1) == test["y"]) for name, f in models.items()}
course.table("Accuracy on points that training never saw", accuracy, ".1%")
course.claim(
    accuracy["one hidden layer"] > 0.95 > 0.6 > accuracy["straight lines"],
    "The network finds the arms, and straight lines cannot.",
)

# %%
with course.figure("What gradient descent found", 3) as (left, *panels):
    course.plot_curves(left, {"straight lines": linear_losses, "one hidden layer": losses})
    for axes, (name, scores) in zip(panels, models.items(), strict=True):
        course.plot_boundary(axes, scores, test, title=name)

# %% [markdown]
# ## Exercises
#
# 1. Change `1 - y**2` to `1 - y`. Which check notices? Skip it: does the network still learn?
# 2. Write `relu` with its `backward`, and use it for `tanh`. What shape do the borders take?
# 3. Start every weight at zero. Use the three formulas to explain which ones can ever move.
#
# ## Source
#
# Rumelhart, Hinton and Williams, *Learning representations by back-propagating errors*, 1986.
