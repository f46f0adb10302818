"""`mlhpc bench`: the rate of a fixed amount of training, its comparison with an earlier one, and tuning."""
