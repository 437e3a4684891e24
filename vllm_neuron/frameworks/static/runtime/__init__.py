"""The Devices that run static graphs, eagerly in CPU mode or compiled on the cores."""
