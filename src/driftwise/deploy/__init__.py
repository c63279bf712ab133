"""Using an adapter without labels: predicting, exporting and timing."""
