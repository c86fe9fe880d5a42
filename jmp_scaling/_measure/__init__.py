"""Running a loss under any choice of precisions and measuring its error: for diagnose and tune."""
