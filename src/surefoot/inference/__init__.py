"""`Predictor`, and the backend and preprocessor protocols that it runs on. No torch is imported."""
