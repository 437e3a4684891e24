"""NNsight 0.8. These are its private interfaces, so its version is checked."""
