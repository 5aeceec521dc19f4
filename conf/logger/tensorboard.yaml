name: tensorboard # Requires pip install ".[tensorboard]"
