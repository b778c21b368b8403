"""Where a model comes from: a path, Hugging Face or Kaggle."""
