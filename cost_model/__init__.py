"""Predicting a kernel's latency: features, an analytical estimate, and XGBoost on top of it."""
