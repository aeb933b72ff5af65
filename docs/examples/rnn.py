"""An RNN's forward and backward pass on TensorArrays, checked against PyTorch's gradients."""

import numpy as np
import torch

import tfqueues as tfq

STEP_COUNT, BATCH_SIZE, FEATURE_COUNT, UNIT_COUNT = 20, 8, 5, 16


def compute_gradients(x, targets, w, u):
    inputs = tfq.TensorArray("float64", STEP_COUNT, clear_after_read=False).unstack(x)
    states = tfq.TensorArray("float64", STEP_COUNT + 1, clear_after_read=False)
    states.write(0, np.zeros((BATCH_SIZE, UNIT_COUNT)))
    for t in range(STEP_COUNT):
        states.write(t + 1, np.tanh(inputs.read(t) @ w + states.read(t) @ u))
    outputs = range(1, STEP_COUNT + 1)
    errors = states.gather(outputs) - targets

    # A state feeds both the loss and the next step. Its gradient slot adds up the two.
    d_states = states.grad("loss").scatter(outputs, errors)
    d_inputs = inputs.grad("loss")
    d_w, d_u = np.zeros_like(w), np.zeros_like(u)
    for t in reversed(range(STEP_COUNT)):
        d_sum = d_states.read(t + 1) * (1 - states.read(t + 1) ** 2)
        d_w += inputs.read(t).T @ d_sum
        d_u += states.read(t).T @ d_sum
        d_inputs.write(t, d_sum @ w.T)
        d_states.write(t, d_sum @ u.T)
    return (errors**2).sum() / 2, d_inputs.stack(), d_w, d_u


def compute_gradients_with_autograd(x, targets, w, u):
    x, w, u = (torch.tensor(array, requires_grad=True) for array in (x, w, u))
    state, loss = torch.zeros(BATCH_SIZE, UNIT_COUNT, dtype=torch.float64), 0
    for step, target in zip(x, torch.tensor(targets), strict=True):
        state = torch.tanh(step @ w + state @ u)
        loss = loss + ((state - target) ** 2).sum() / 2
    loss.backward()
    return loss.item(), x.grad.numpy(), w.grad.numpy(), u.grad.numpy()


if __name__ == "__main__":
    shapes = (
        (STEP_COUNT, BATCH_SIZE, FEATURE_COUNT),
        (STEP_COUNT, BATCH_SIZE, UNIT_COUNT),
        (FEATURE_COUNT, UNIT_COUNT),
        (UNIT_COUNT, UNIT_COUNT),
    )
    rng = np.random.default_rng(0)
    problem = [rng.normal(0, 0.3, shape) for shape in shapes]
    results = compute_gradients(*problem), compute_gradients_with_autograd(*problem)
    for name, actual, expected in zip(["loss", "dx", "dw", "du"], *results, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-12)
        print(f"{name} matches PyTorch to {np.abs(actual - expected).max():.0e}")
