"""Everything that runs jobs: the driver, its pools of workers, Ray, and submission to a cluster."""
