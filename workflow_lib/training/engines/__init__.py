"""One folder per engine: how ranks share a model, its gradients and its optimizer."""
