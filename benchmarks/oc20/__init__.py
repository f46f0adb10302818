"""OpenCatalyst: DimeNet++ on the forces of OC20."""
