"""Models. They name logical axes and call `Linear`, and know no mesh or format."""
