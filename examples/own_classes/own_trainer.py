"""A standard Lightning script. The marked lines add cluster paths and a calibrated predictor."""

import pytorch_lightning as pl
from my_data import DigitsData
from my_model import ConvNet, LitClassifier

from surefoot import (
    ClusterPathCallback,  # Added.
    calibrate,  # Added.
)

pl.seed_everything(0)
model = LitClassifier(ConvNet())
data = DigitsData()
callback = ClusterPathCallback()  # Added.
pl.Trainer(max_epochs=15, callbacks=[callback]).fit(model, data)  # Added: the callback.

validation = data.val_dataloader()
calibration = data.test_dataloader()  # These rows have not influenced the model.
predictor = calibrate(model, validation, calibration, paths=callback.paths)  # Added.

images, _ = next(iter(validation))
print(predictor.guarantee)
print(predictor.predict(images[:3]))
# Inverted images are out-of-distribution, so the predictor abstains on them.
print(predictor.predict(1 - images[:3])[["accepted", "reason"]])
