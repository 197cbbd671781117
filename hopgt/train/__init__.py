"""Training, saved runs and prediction."""

from hopgt.extras import needs_extra

with needs_extra("hopgt.train", "train"):
    from hopgt.train.loader import Loader
    from hopgt.train.prediction import Prediction, predict
    from hopgt.train.run import Run
    from hopgt.train.task import Split, Task
    from hopgt.train.trainer import Trainer, TrainSettings
    from hopgt.train.training import train

__all__ = [
    "Loader",
    "Prediction",
    "Run",
    "Split",
    "Task",
    "TrainSettings",
    "Trainer",
    "predict",
    "train",
]
