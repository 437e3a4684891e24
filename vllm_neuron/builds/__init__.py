"""The compile cache: what identifies a compiled build, and where builds are kept."""
