"""One run and a batch: recipes, planning, the pipeline and the report. Private."""
