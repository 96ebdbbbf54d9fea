"""What crosses processes: messages, the model card, the vocabulary and Redis."""
