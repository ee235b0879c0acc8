"""Looking at heads on one input: as a page that is served or sent, or as a picture."""
