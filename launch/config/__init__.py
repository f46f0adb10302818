"""What a launch was asked to do, and how it fits on the machine."""
