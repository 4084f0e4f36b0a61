"""Schedule-free AdamW in float64 NumPy, with all three sequences stored as in the paper."""

import numpy as np


class ReferenceOptimizer:
    """The sequences `x`, `y` and `z` of one weight."""

    def __init__(
        self,
        weight,
        learning_rate=0.01,
        beta_1=0.9,
        beta_2=0.999,
        epsilon=1e-8,
        warmup_steps=0,
        weight_decay=0.0,
    ):
        self.x = self.y = self.z = np.array(weight, np.float64)
        self.velocity = np.zeros_like(self.x)
        self.update_count, self.squared_rate_sum = 0, 0.0
        # Keras stores the learning rate in float32.
        self.learning_rate = float(np.float32(learning_rate))
        self.beta_1, self.beta_2, self.epsilon = beta_1, beta_2, epsilon
        self.warmup_steps, self.weight_decay = warmup_steps, weight_decay

    def update(self, gradient, scale=1.0, mask=True):
        """Updates the elements in `mask`. `scale` is the weight's `learning_rate_scale`."""
        g = np.asarray(gradient, np.float64)
        self.update_count = t = self.update_count + 1
        rate = self.learning_rate * (t / self.warmup_steps if t < self.warmup_steps else 1)
        self.squared_rate_sum += rate**2
        velocity = self.beta_2 * self.velocity + (1 - self.beta_2) * g * g
        direction = g / (np.sqrt(velocity / (1 - self.beta_2**t)) + self.epsilon)
        z = self.z - scale * rate * (direction + self.weight_decay * self.y)
        x = self.x + (z - self.x) * (rate**2 / self.squared_rate_sum if rate else 0)
        self.velocity = np.where(mask, velocity, self.velocity)
        self.z, self.x = np.where(mask, z, self.z), np.where(mask, x, self.x)
        self.y = (1 - self.beta_1) * self.z + self.beta_1 * self.x


def run_reference(weights, batches, **arguments):
    """Returns one `ReferenceOptimizer` for each of `weights`, after the updates in `batches`."""
    references = [ReferenceOptimizer(weight.numpy(), **arguments) for weight in weights]
    for gradients in batches:
        for reference, gradient in zip(references, gradients, strict=True):
            reference.update(gradient)
    return references
