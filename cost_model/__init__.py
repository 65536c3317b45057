"""Predicting and measuring time: features, the XGBoost model, the worker and the records."""
