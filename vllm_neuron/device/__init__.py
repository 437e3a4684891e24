"""The contract between the core and the frameworks: Row, Result, Device and Spec."""
