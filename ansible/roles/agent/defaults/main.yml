noderoll_package_file: ""
noderoll_token: ""
noderoll_labels: {}
noderoll_allow_scripts: false
