"""The training of one trial. It knows torch, and nothing of Ray or MLflow."""
