"""Steps and jobs that go beyond a filter: downsampling, labelling, inference, measurements and statistics."""
