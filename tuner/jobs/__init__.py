"""Work as Ray jobs, which outlive the machine that submits them."""
