name: foreign
dataset: null # The OOD data, as a choice of the dataset group, such as mnist.
path: null # Alternatively, the OOD data as a table file or an image directory.
rows: 2000
