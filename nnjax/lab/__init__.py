"""The page behind `nnjax lab`. It runs the lessons and the benchmark as child processes."""
