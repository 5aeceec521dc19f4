"""The LightningDataModules of all data sets, with their splits, folds, batches and augmentation."""
