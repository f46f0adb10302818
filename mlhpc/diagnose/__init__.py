"""Finding out what is wrong or slow on a machine: the doctor, the assessment and the storage feed."""
