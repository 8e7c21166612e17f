"""TIFF files as tifffile reads them: stacks, OME-TIFF, ImageJ and slides. Start with `reader`."""
