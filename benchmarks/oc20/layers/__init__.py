"""The parts of DimeNet++ that have derivatives or products of their own."""
