"""Running a trained model: the decoder, its cache and engine; generate, eval and export."""
