"""The parity runs as the reference would be told to make them: command lines, with their YAML files."""

import shutil

import yaml

from tests.support.commands import shared


def deepcam_words(run, checkpoint):
    """`run` is the `hyperparameters` of an entry of golden.json's `runs`."""
    values = dict(run)
    ranks, epochs, schedule = (values.pop(key) for key in ("ranks", "epochs", "lr_schedule"))
    pairs = [f"{key}={' '.join(map(str, value)) if key == 'milestones' else value}" for key, value in schedule.items()]
    words = ["mpirun", "-np", ranks, "python", "train.py", "--lr_schedule", ",".join(pairs)]
    for name, value in values.items():
        words += [f"--{name}", *(value if isinstance(value, list) else [value])]
    words += ["--max_epochs", epochs, "--save_frequency", epochs, "--logging_frequency", 1]
    return [*words, "--checkpoint", checkpoint, "--data_dir_prefix", shared("parity/deepcam/data")]


def cosmoflow_words(values, checkpoint, folder):
    """The reference takes weights only by resuming, so they lie in its output folder as epoch 0's."""
    data = ("sample_shape", "apply_log", "n_train", "n_valid", "batch_size", "n_epochs")
    model = ("conv_size", "kernel_size", "n_conv_layers", "fc1_size", "fc2_size", "l2", "dropout")
    content = {
        "data": {"name": "cosmo", "compression": "GZIP", **{name: values[name] for name in data}},
        "model": {"name": "cosmoflow", **{name: values[name] for name in model}},
        "optimizer": {"name": "SGD", "momentum": values["momentum"]},
        "lr_schedule": values["lr_schedule"],
    }
    (folder / "cosmo.yaml").write_text(yaml.safe_dump(content))
    shutil.copy(checkpoint, folder / "checkpoint-000.h5")
    words = ["python", "train.py", folder / "cosmo.yaml", "--resume", "--output-dir", folder]
    return [*words, "--data-dir", shared("parity/cosmoflow/data")]


def oc20_words(values, checkpoint, folder):
    train, val = ({"src": str(shared(f"parity/oc20/data/{split}"))} for split in ("train", "val"))
    units = {"normalize_labels": True, "grad_target_mean": 0.0, "grad_target_std": 2.887317180633545}
    optim = {**values, "energy_coefficient": 0, "force_coefficient": 50}
    (folder / "oc20.yml").write_text(yaml.safe_dump({"dataset": [train | units, val], "optim": optim}))
    words = ["python", "main.py", "--mode", "train", "--distributed", "--config-yml", folder / "oc20.yml"]
    return [*words, "--checkpoint", checkpoint]
