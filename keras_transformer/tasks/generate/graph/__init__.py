"""The generator's conversations and its search, as the ops of a SavedModel."""
