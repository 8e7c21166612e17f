"""The self-contained HTML page that `tilewright report` writes about an output.

Start at `page`, which chooses the file and puts the page together. `array_section` builds the part about one array, and
ends with the list from `job_details`. For its pictures, `slice_pairs` opens the source and the result, and `slices`
chooses what to read of them, within the box from `zoom`. `slice_pictures` draws each slice, with
`label_colours`, and `figures` lays those out and draws the charts. `advice` says what to do about the bottleneck.
`markup`, `png` and `times` format HTML, images and times. `preview_picture` draws slices for `tilewright preview`.
"""
