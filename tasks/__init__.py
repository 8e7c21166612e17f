"""Everything that is computed: steps, their kernels, the plan of a job, and the worker that carries it out."""
