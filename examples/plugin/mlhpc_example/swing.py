import numpy as np


def swing(random):
    """Return one sample: 32 noisy angles, and the frequency and the damping, each scaled to between -1 and 1."""
    truth = random.uniform(-1, 1, 2)
    frequency, damping, time = 2 + truth[0], 0.3 + 0.2 * truth[1], np.linspace(0, 6, 32)
    angles = np.exp(-damping * time) * np.cos(frequency * time)
    return {"angles": angles + random.normal(0, 0.01, time.shape), "truth": truth}
