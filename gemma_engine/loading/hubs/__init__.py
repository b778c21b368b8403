"""Where a model comes from: a path, Hugging Face, Kaggle or Ollama's store."""
