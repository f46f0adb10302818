"""Using a trained model and a data set outside a run."""
