"""The input pipeline: from a sample's file to a batch on the device."""
