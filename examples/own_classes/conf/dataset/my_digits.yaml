_target_: my_data.DigitsData
batch_size: 64
